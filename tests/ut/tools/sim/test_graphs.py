"""Task updates: the safe orders give eager's results, and each unsafe one is reported."""

import threading

import pytest
import torch
import torch_npu

from vllm_npu_spec.tools.sim import errors, stats

attention = torch_npu.npu_fused_infer_attention_score_v2


class Step:
    """Two attention calls in a row, captured as tasks."""

    def __init__(self, zero_in_capture=False):
        self.x = torch.randn(2, 2, 64)
        self.result = torch.zeros(2, 2, 64)
        self.cache = torch.randn(2, 128, 64)
        self.fixed = dict(
            block_table=torch.tensor([[1]], dtype=torch.int32),
            atten_mask=torch.ones(2048, 2048, dtype=torch.int8).triu(1),
            actual_seq_qlen=[2],
            num_query_heads=2,
            num_key_value_heads=1,
            input_layout="TND",
            sparse_mode=3,
            block_size=128,
        )
        self.workspace = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(
            self.x, self.cache, self.cache, actual_seq_kvlen=[2], **self.fixed
        )
        self.graph, self.updater, self.tasks = torch.npu.NPUGraph(), torch.npu.Stream(), []
        with torch.npu.graph(self.graph):
            if zero_in_capture:
                self.workspace = torch.zeros_like(self.workspace)
            self.result.copy_(self._capture(self._capture(self.x * 0.5) + 1))

    def _call(self, query, out, length, **changes):
        arguments = self.fixed | {"workspace": self.workspace} | changes
        attention.out(
            query, self.cache, self.cache, actual_seq_kvlen=[length], out=out, **arguments
        )

    def _capture(self, query):
        stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
        out = [torch.empty_like(query), torch.empty(1)]
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        self._call(query, out, 2)
        self.tasks.append((torch.npu.graph_task_group_end(stream), event, query, out))
        return out[0]

    def wait(self):
        self.updater.wait_stream(torch.npu.current_stream())

    def update(self, length, tasks=slice(None), **changes):
        with torch.npu.stream(self.updater):
            for handle, event, query, out in self.tasks[tasks]:
                torch.npu.graph_task_update_begin(self.updater, handle)
                self._call(query, out, length, **changes)
                torch.npu.graph_task_update_end(self.updater)
                event.record(self.updater)

    def run(self, length, **changes):
        self.wait()
        self.graph.replay()
        self.update(length, **changes)

    def eager(self, length):
        def attend(x):
            return attention(x, self.cache, self.cache, actual_seq_kvlen=[length], **self.fixed)[0]

        return attend(attend(self.x * 0.5) + 1)


@pytest.fixture
def step():
    return Step()


def test_replays_follow_new_lengths_and_inputs(step):
    before = stats()
    for length in (5, 90, 17):
        step.x.normal_()
        step.run(length)
        assert torch.equal(step.result, step.eager(length))
    assert stats()["replays"] - before["replays"] == 3
    assert stats()["task_updates"] - before["task_updates"] == 6


def test_a_blocking_replay_needs_its_updates_first(step, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    for length in (5, 9):
        step.update(length)
        step.graph.replay()
        assert torch.equal(step.result, step.eager(length))
    with pytest.raises(errors.DeadlockError):
        step.run(7)


def test_an_update_may_move_a_tensor(step):
    step.fixed["block_table"] = torch.tensor([[0]], dtype=torch.int32)
    step.run(9)
    assert torch.equal(step.result, step.eager(9))


@pytest.mark.parametrize("then", ["synchronize", "replay", "eager", "read"])
def test_a_skipped_task_is_a_missed_update(step, then):
    step.graph.replay()
    step.update(5, tasks=slice(1))
    with pytest.raises(errors.MissedUpdateError, match="1 of its 2 events"):
        {
            "synchronize": torch.npu.synchronize,
            "replay": step.graph.replay,
            "eager": lambda: step.eager(5),
            "read": step.result.tolist,
        }[then]()


def test_a_record_without_an_update_is_a_missed_update(step):
    step.run(5)
    step.wait()
    step.graph.replay()
    with pytest.raises(errors.MissedUpdateError):
        step.tasks[0][1].record(step.updater)


def test_waiting_after_the_replay_is_a_deadlock(step):
    step.graph.replay()
    step.wait()
    with pytest.raises(errors.DeadlockError):
        step.update(5)


def test_updating_on_the_replaying_stream_is_a_deadlock(step):
    step.updater = torch.npu.current_stream()
    with pytest.raises(errors.DeadlockError):
        step.run(5)


def test_a_host_sync_before_the_updates_is_a_deadlock(step):
    step.graph.replay()
    done = torch.npu.current_stream().record_event()
    assert not done.query()
    with pytest.raises(errors.DeadlockError):
        done.synchronize()


def test_another_thread_may_wait_for_a_pending_replay(step):
    step.graph.replay()
    done, seen = torch.npu.current_stream().record_event(), []
    waiter = threading.Thread(target=lambda: seen.append(done.synchronize() or step.result.clone()))
    waiter.start()
    step.update(5)
    waiter.join()
    assert torch.equal(seen[0], step.eager(5))


def test_not_waiting_for_the_previous_replay_is_a_race(step):
    step.run(5)
    step.graph.replay()
    with pytest.raises(errors.RaceError):
        step.update(6)


def test_a_host_sync_also_orders_the_update(step):
    step.run(5)
    torch.npu.current_stream().synchronize()
    step.graph.replay()
    step.update(6)
    assert torch.equal(step.result, step.eager(6))


def test_an_event_is_recorded_once_for_a_replay(step):
    step.update(5)
    with pytest.raises(errors.UpdateError, match="twice"):
        step.tasks[0][1].record(step.updater)


@pytest.mark.parametrize(
    "change",
    [
        {"sparse_mode": 4},
        {"actual_seq_qlen": [1, 2]},
        {"block_table": torch.zeros(1, 2, dtype=torch.int32)},
        {"workspace": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_update_keeps_shapes_and_mode(step, change):
    with pytest.raises(errors.UpdateError, match=next(iter(change))):
        step.run(5, **change)


def test_the_workspace_is_checked(step):
    with pytest.raises(errors.LimitError, match="too small"):
        step.run(5, workspace=step.workspace[:-1])
    with pytest.raises(errors.LimitError, match="start its storage"):
        step.run(5, workspace=step.workspace.repeat(2)[1:])


def test_a_workspace_that_each_replay_would_zero_is_refused():
    with pytest.raises(errors.CaptureError, match="workspace is zeroed in the capture"):
        Step(zero_in_capture=True)


def test_lists_are_frozen_outside_a_task(step):
    graph, lengths = torch.npu.NPUGraph(), [5]
    arguments = dict(actual_seq_kvlen=lengths, **step.fixed)
    with torch.npu.graph(graph):
        out = attention(step.x, step.cache, step.cache, **arguments)[0]
    expected = attention(step.x, step.cache, step.cache, **arguments)[0]
    lengths[0] = 50
    graph.replay()
    assert torch.equal(out, expected)
