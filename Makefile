PYTHON ?= $(firstword $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
INSTALLED := .venv/installed
# Put in front of everything that starts Ray, for example to confine it to a network namespace.
SANDBOX ?=
# The contract tests, with the packages in a folder laid over .venv.
contract = PYTHONPATH=$(CURDIR)/$(1) CUDA_VISIBLE_DEVICES= $(SANDBOX) $(BIN)/python -m pytest --confcutdir=tests/contract
# A file's tests stay together and in order, since many share one run or server.
PYTEST_IN_PARALLEL := $(BIN)/python -m pytest --numprocesses=$(or $(JOBS),2) --dist=loadfile
IN_CI := not long and not chaos and not modes
ON_26_11 := PYTHONPATH=$(CURDIR)/.venv-26.11 AMDLLM_VLLM_PATH=$(CURDIR)/.venv-26.11 $(SANDBOX) $(PYTEST_IN_PARALLEL) --verl=0.9.1
ENGINE ?= docker
STACK ?= 26.09
include docker/pins.env docker/stacks/$(STACK).env

.PHONY: install install-vllm install-26.11 install-sky demo lint test test-integration test-vllm test-vllm-26.09
.PHONY: test-vllm-26.11 test-sky test-26.11 test-modes test-gpu test-slurm test-long chaos docs lock
.PHONY: install-decoding test-decoding install-peers test-peers install-clients install-triton image-rocm image-layer image-cpu lint-images test-images

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Training needs Python 3.11 or 3.12: make PYTHON=/path/to/python3.12"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,triton,dev]'
	touch $@

install-vllm: .venv-vllm/installed

# Laid over .venv for the contract tests only. vLLM's full requirements include a torchvision that CPU torch cannot load.
.venv-vllm/installed: tests/contract/26.09.txt tests/contract/requirements.txt | $(INSTALLED)
	rm -rf .venv-vllm
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-vllm --requirement $<
	touch $@

install-sky: .venv-sky/installed

# Laid over .venv for SkyPilot's parser only.
.venv-sky/installed: tests/launching/contract/requirements.txt | $(INSTALLED)
	rm -rf .venv-sky
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-sky --requirement $<
	touch $@

install-26.11: .venv-26.11/installed

# Laid over .venv. verl's wheel also has a package called tests, which would hide ours.
.venv-26.11/installed: tests/contract/26.11.txt tests/contract/requirements.txt | $(INSTALLED)
	rm -rf .venv-26.11
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-26.11 --requirement $<
	rm -rf .venv-26.11/tests .venv-26.11/scripts
	touch $@

install-decoding: .venv-decoding/installed

.venv-decoding/installed: tests/decoding/requirements.txt | $(INSTALLED)
	rm -rf .venv-decoding
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-decoding --requirement $<
	touch $@

install-clients: .venv-clients/installed

# Laid over .venv for the clients that tests/serving/test_clients.py points at `serve`.
.venv-clients/installed: tests/serving/requirements.txt | $(INSTALLED)
	rm -rf .venv-clients
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-clients --requirement $<
	touch $@

install-peers: .venv-peers/verifiers/installed .venv-peers/openenv/installed .venv-peers/fla/installed

# Laid over .venv for the tests against TRL, verifiers, OpenEnv and flash-linear-attention.
.venv-peers/%/installed: tests/peers/%.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

install-triton: .venv-triton/installed

# NVIDIA's Triton Inference Server, for tests/exporting/test_triton.py.
.venv-triton/installed: tests/exporting/requirements.txt | $(INSTALLED)
	rm -rf .venv-triton
	$(BIN)/pip install --quiet --no-deps --no-compile --target .venv-triton --requirement $<
	touch $@

demo: install
	$(SANDBOX) $(BIN)/python -m amdllm.train +recipe=grpo_tiny

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Node.js. `make test` has the shellcheck of the same files.
lint-images:
	for file in docker/Dockerfile.*; do npx --yes dockerfile-utils@0.16.3 lint $$file || exit; done

test: install
	$(SANDBOX) $(PYTEST_IN_PARALLEL) -m 'not integration and $(IN_CI)'

test-integration: install install-vllm install-26.11 install-decoding install-sky install-peers
	$(SANDBOX) $(PYTEST_IN_PARALLEL) -m 'integration and $(IN_CI)'
	$(MAKE) --jobs=2 --output-sync test-vllm-26.11 test-decoding test-peers test-vllm-26.09 test-sky

test-vllm: test-vllm-26.09 test-vllm-26.11

test-vllm-26.09: install-vllm
	$(call contract,.venv-vllm) tests/contract/compiled
	TRITON_INTERPRET=1 $(call contract,.venv-vllm) tests/contract/interpreted

# The tests of the patches and of amdllm's own kernels are contracts with verl, Ray, transformers and Triton.
# Five model families run here, and all of them in `make test-26.11`.
test-vllm-26.11: install-26.11
	$(call contract,.venv-26.11) tests/contract/compiled
	TRITON_INTERPRET=1 $(call contract,.venv-26.11) tests/contract/interpreted
	$(ON_26_11) tests/patches tests/kernels/test_compile_for_amd.py tests/tuned_path tests/rl/test_families.py \
	  -k 'not test_families or llama or gemma4 or gpt_oss or qwen3_5_moe or qwen3_vl_moe'

test-decoding: install-26.11 install-decoding
	PYTHONPATH=$(CURDIR)/.venv-26.11:$(CURDIR)/.venv-decoding $(SANDBOX) $(BIN)/python -m pytest --confcutdir=tests/decoding tests/decoding

test-sky: install-sky
	PYTHONPATH=$(CURDIR)/.venv-sky $(SANDBOX) $(BIN)/python -m pytest --confcutdir=tests/launching/contract tests/launching/contract

test-peers: install-peers
	PYTHONPATH=$(CURDIR)/.venv-peers/verifiers $(SANDBOX) $(BIN)/python -m pytest tests/peers/test_trl.py tests/peers/test_verifiers.py
	PYTHONPATH=$(CURDIR)/.venv-peers/openenv $(SANDBOX) $(BIN)/python -m pytest tests/peers/test_openenv.py
	PYTHONPATH=$(CURDIR)/.venv-peers/fla $(BIN)/python -m pytest tests/peers/test_fla.py

test-modes: install
	$(SANDBOX) $(PYTEST_IN_PARALLEL) -m modes

# Both tiers, the modes, and vLLM's real server. Each run checks the version of verl that its workers imported.
test-26.11: install-26.11 install-vllm
	$(ON_26_11) -m 'not long and not chaos'
	$(ON_26_11) -m long tests/rl tests/serving/test_vllm.py tests/evaluation/test_vllm.py tests/end_to_end/test_ray_job.py

# In the environment that has the GPU's torch, Triton and vLLM, such as AMD's image. Nothing is installed.
test-gpu:
	$(SANDBOX) $(PYTHON) -m pytest --gpu tests/benchmarks tests/diagnosis tests/kernels tests/serving tests/rl tests/tuning tests/end_to_end tests/stacks
	$(SANDBOX) $(PYTHON) -m pytest --confcutdir=tests/decoding tests/decoding

test-long: install install-vllm install-clients install-triton test-images
	$(PYTHON) -m venv --clear .venv-git
	.venv-git/bin/pip install --quiet torch==2.13.0 'amdllm[train] @ git+file://localhost$(CURDIR)'
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --quiet --include '*.json' --include '*.txt' --include '*.safetensors'
	AMDLLM_INSTALLED_PYTHON=$(CURDIR)/.venv-git/bin/python $(SANDBOX) $(BIN)/python -m pytest -m long \
	  --ignore=tests/launching/test_real_slurm.py

# As root, with: apt-get install slurmctld slurmd slurm-client munge iproute2 docker.io podman crun
test-slurm: install
	$(SANDBOX) $(BIN)/python -m pytest -m long -rs tests/launching/test_real_slurm.py

# These tests install packages, so only what they start of Ray goes into the sandbox.
test-images: install
	AMDLLM_IMAGE_SANDBOX='$(SANDBOX)' $(BIN)/python -m pytest -m long tests/docker

chaos: install
	$(SANDBOX) $(BIN)/python -m pytest -m chaos

image-rocm image-layer image-cpu: image-%:
	$(ENGINE) build --file docker/Dockerfile.$* --tag $(or $(TAG),amdllm:$*) $(call build_args,docker/Dockerfile.$*) $(BUILD_FLAGS) .

# Each ARG that a Dockerfile leaves without a value takes that of the variable with its name.
build_args = $(foreach name,$(shell sed -n 's/^ARG \([A-Z_]*\)$$/\1/p' $(1)),--build-arg '$(name)=$($(name))')
image-layer: BASE ?= $(error Name the image to build on: make image-layer BASE=IMAGE)
image-layer: BASE_USER ?= $(shell $(ENGINE) image inspect --format '{{.Config.User}}' '$(BASE)' 2>/dev/null)

docs: install
	$(BIN)/python docs/write_keys.py
	$(BIN)/python -m tests.support.families

lock: install
	{ echo '# The development environment, as written by `make lock`.'; \
	  $(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda)-' | sed 's/+cpu$$//'; } > constraints.txt
