#!/bin/bash
# Write files/ and recorded/ anew, with each tool in an environment of its own.
# Usage: tests/helpers/real_files/make.sh FOLDER_FOR_ENVIRONMENTS [TOOL...]
set -euo pipefail
environments=$(realpath "${1:?name a folder outside the checkout for the environments}")
shift
here=$(dirname "$(realpath "$0")")
export PYTHONPATH=$here/../../.. OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1

install() {
    uv pip install --quiet --python "$environments/$tool" "$@"
}

# The tools get relative paths, since some store them. The heads need transformers' model first.
mkdir -p "$here/files" && cd "$here/files"
for tool in ${*:-transformers llmcompressor msmodelslim glm5 speculators specforge eagle deepspec dflash}; do
    uv venv --quiet --allow-existing --python 3.11 "$environments/$tool"
    case $tool in
        transformers) install torch==2.14.0 transformers==5.25.1 ;;
        llmcompressor) install torch==2.14.0 transformers==5.21.0 llmcompressor==0.15.0 ;;
        msmodelslim) install torch==2.14.0 transformers==4.57.6 msmodelslim==26.1.0 ;;
        glm5) install torch==2.14.0 transformers==5.4.0 msmodelslim==26.1.0 ;;
        speculators) install torch==2.14.0 transformers==5.19.0 speculators==0.9.0 ;;
        # These also require a GPU server, a web interface or data sets, which saving does not use.
        specforge)
            install torch==2.14.0 transformers==5.8.1 accelerate pydantic pyyaml
            install --no-deps specforge==0.2.0
            ;;
        eagle)
            install torch==2.14.0 transformers==4.57.6 accelerate
            install --no-deps eagle-llm==1.2.1
            ;;
        dflash)
            install torch==2.14.0 transformers==5.15.0
            install --no-deps dflash==0.1.0
            ;;
        # DeepSpec is not a package, so its source goes where a package's would.
        deepspec)
            install torch==2.14.0 transformers==5.8.1 accelerate pyyaml
            curl -fsSL https://github.com/deepseek-ai/DeepSpec/archive/afdfa7c.tar.gz |
                tar xz -C "$environments/$tool/lib/python3.11/site-packages" --strip-components 1
            ;;
    esac
    rm -rf "$tool"-*
    "$environments/$tool/bin/python" -m "tests.helpers.real_files.by_$tool"
    case $tool in
        speculators) "$environments/$tool/bin/python" -m tests.helpers.real_files.by_speculators_dflash ;;
        specforge) "$environments/$tool/bin/python" -m tests.helpers.real_files.by_specforge_dspark ;;
    esac
done
