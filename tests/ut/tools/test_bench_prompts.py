"""The files that `bench --prompts` reads."""

import json
import os
import subprocess
import sys

import pytest

from vllm_npu_spec.tools.bench.prompts import read_prompts
from vllm_npu_spec.tools.bench.workload import BenchError

FIRST, SECOND = "Wie groß ist π?", "你好\u2028[1]"


def chat(text, tools=None):
    return {"messages": [{"role": "user", "content": text}], "tools": tools}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records)


ANSWERED = [*chat(FIRST)["messages"], {"role": "assistant", "content": "3"}]
SHAREGPT = [{"from": "human", "value": FIRST}, {"from": "gpt", "value": "3"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": SECOND}]}]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", f"\ufeff{FIRST}\r\n\r\n{SECOND}", [FIRST, SECOND]),
        ("a.txt", '[1] is a note\n"Quoted"\n42\n', ["[1] is a note", '"Quoted"', "42"]),
        ("a.json", json.dumps([FIRST, SECOND], indent=1), [FIRST, SECOND]),
        ("a.jsonl", lines(FIRST, SECOND), [FIRST, SECOND]),
        ("a", lines({"prompt": FIRST}, {"turns": [SECOND, "And?"]}), [FIRST, SECOND]),
        ("a.json", json.dumps(ANSWERED), [chat(FIRST)]),
        ("a.json", json.dumps([{"conversations": SHAREGPT}, PARTS]), [chat(FIRST), chat(SECOND)]),
        ("a.jsonl", lines({"body": chat(FIRST, ["tool"])}), [chat(FIRST, ["tool"])]),
    ],
    ids=lambda value: value if value in ("a", "a.txt", "a.json", "a.jsonl") else "",
)
def test_prompts_come_in_the_formats_that_people_have(name, text, expected, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == expected


def test_prompts_are_utf8_whatever_the_locale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_bytes(FIRST.encode())
    code = (
        "from vllm_npu_spec.tools.bench.prompts import *; print(ascii(read_prompts(Path('a.txt'))))"
    )
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    shown = subprocess.check_output([sys.executable, "-c", code], env=ascii_locale, text=True)
    assert shown.strip() == ascii([FIRST])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", FIRST.encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", b" \n", "holds no prompt"),
        ("a.json", b"[]", "holds no prompt"),
        ("a.json", b'["one", "two"', "a.json is not JSON"),
        ("a.json", b'["one", ""]', "item 2: a prompt is a text"),
        ("a.jsonl", b'{"prompt": "one"}\n\n{"prompt"\n', "line 3, is not JSON"),
        ("a.jsonl", b'{"prompt": "one"}\n{"id": 2}\n', "line 2: a prompt is a text"),
        ("a.json", b'[{"role": "assistant", "content": "a"}]', "no message to answer"),
        ("a.json", b'[{"role": "user", "content": [{"type": "image_url"}]}]', "only text"),
    ],
)
def test_a_bad_prompt_is_named_by_its_place(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BenchError, match=message):
        read_prompts(tmp_path / name)


def test_chats_with_nothing_to_answer_are_skipped(tmp_path, capsys):
    turns = ("gpt", "a"), ("system", "a"), ("human", "")
    chats = [], None, *([{"from": who, "value": text}] for who, text in turns), SHAREGPT
    file = tmp_path / "sharegpt.json"
    file.write_text(json.dumps([{"id": "a", "conversations": each} for each in chats]))
    assert read_prompts(file) == [chat(FIRST)]
    assert "Skipping 5 of the chats" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", f"id,prompt\n1,{FIRST}\n2,{SECOND}\n", [FIRST, SECOND]),
        (
            "a.CSV",
            '\ufeffPrompt ,id\r\n"One, ""two""\r\n\r\nthree",1\r\n,\r\n\r\nfour,2',
            ['One, "two"\n\nthree', "four"],
        ),
        ("a.csv", "id;question\n1;One, two, three\n", ["One, two, three"]),
        ("a.tsv", 'id\ttext\n1\tSay "one", two\n', ['Say "one", two']),
        ("a.csv", '"prompt"\n"One, two"\n[3]\n', ["One, two", "[3]"]),
        ("a.csv", "text,prompt\nAn answer,one\n", ["one"]),
        ("a.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000]),
        ("a.txt", "id,prompt\n1,one\n", ["one"]),
        ("a.txt", "Question, and answer it\nOne\n", ["Question, and answer it", "One"]),
        ("a.txt", "Question\nOne, two\n", ["Question", "One, two"]),
    ],
    ids=range(10),
)
def test_a_table_gives_its_column_of_prompts(name, text, expected, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,input\n1,one\n", "no column named prompt, question or text.*'id,input'"),
        ("My prompts\nid,prompt\n1,one\n", "no column named.*'My prompts'"),
        ("prompt,prompt\none,two\n", "two columns named prompt"),
        ("id,prompt\n", "holds no prompt"),
        ("id,prompt\n1,one\n2,two, three\n", "line 3: the row has 3 cells.*header has 2"),
        ("id,prompt\n1,one\n2\n", "line 3: the row has 1 cells"),
        ("id,prompt\n1,one\n2,\n", "line 3: its prompt is empty"),
        ('id,prompt\n1,"one\n2,two\n', "line 2: unexpected end of data"),
    ],
)
def test_a_bad_table_is_refused_by_its_place(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(BenchError, match=message):
        read_prompts(tmp_path / "a.csv")
