PYTHON ?= python3
VENV ?= .venv
KERAS_BACKEND ?= jax
BIN := $(VENV)/bin
# Python compiles the few modules that are used as it imports them, and must keep that work: the
# tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
ENGINES := tf-dtensor tf-xla jax
NEWEST_PYTHON ?= python3.13
NEWEST := $(VENV)-newest
# JAX's CUDA compiler, in a folder of its own so that the other tests don't load it.
CUDA := $(VENV)/cuda
# PyTorch, transformers and PEFT, which tests load exports with in a process of their own.
TRANSFORMERS := $(VENV)/transformers
# TRL and what else it needs beside those: the peer of the post-training recipes.
TRL := $(VENV)/trl
# The wheels for `gpu-report`, and the Python and the processor of the machine that has the GPU.
WHEELS ?= wheels
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
GPU_VENV ?= $(VENV)-gpu
OFFLINE_INSTALL := $(GPU_VENV)/bin/python -m pip install --quiet --no-index --no-deps --ignore-installed
# Says on which engine `test-drawn` runs each test. Each change to the package deals them anew.
DRAW ?= $(shell git rev-parse HEAD:keras_dtensor)
PYTEST := $(BIN)/python -m pytest --quiet

# The tests, in groups that don't overlap.
marks.backbones := backbones
marks.cuda := cuda
marks.examples := examples
marks.hosts := hosts
marks.kills := kills
marks.rehearsal := rehearsal
marks.sweep := sweep
marks.plain := not (examples or hosts or kills or sweep or backbones or gpu or cuda or rehearsal or inside_job)
# All the plain tests in one process would fill 18 GB on TensorFlow, so `test-all` takes thirds.
$(foreach third,a-d e-p q-z,$(eval marks.$(third) := $(marks.plain)) \
	$(eval options.$(third) := --ignore-glob 'tests/[!$(third)]*'))
environment.cuda := JAX_PLATFORMS=cpu PYTHONPATH=$(abspath $(CUDA))
options.examples := --timeout 3000
options.rehearsal := --timeout 3000
options.kills := --timeout 3000 -rP

# $(call run,JOBS,GROUPS,MARKS) runs a process for each group and engine, since Keras fixes its
# backend at import. They share stock Keras's results through a new folder.
run = references=$$(mktemp -d) && trap 'rm -r "$$references"' EXIT && TEST_REFERENCES=$$references \
	$(MAKE) --no-print-directory --keep-going --jobs=$1 --output-sync ONLY='$3' \
	$(foreach group,$2,$(if $(filter cuda backbones rehearsal,$(group)),group-jax.$(group),$(ENGINES:%=group-%.$(group))))

.PHONY: demo test test-all test-drawn test-newest test-examples test-hosts test-kills test-cuda \
	test-rehearsal test-gpu gpu-wheels gpu-report sweep sweep-backbones fuzz lint benchmarks

demo: $(VENV)/.$(KERAS_BACKEND)
	KERAS_BACKEND=$(KERAS_BACKEND) $(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(call run,3,plain,core)

# Two at once, since some tests start several processes and hold them to time limits.
test-all: $(VENV)/.benchmarks $(CUDA)/.done $(TRL)/.done
	$(call run,2,a-d e-p q-z hosts examples sweep backbones kills cuda rehearsal)

test-drawn: $(VENV)/.dev $(CUDA)/.done $(TRANSFORMERS)/.done
	$(call run,2,examples plain hosts cuda sweep,drawn and not core)

test-examples test-hosts test-kills: test-%: $(VENV)/.dev
	$(call run,2,$*)

test-examples: $(TRANSFORMERS)/.done

test-cuda: $(VENV)/.dev $(CUDA)/.done
	$(call run,1,cuda)

test-rehearsal: $(VENV)/.benchmarks $(CUDA)/.done $(TRANSFORMERS)/.done
	$(call run,1,rehearsal)

sweep: $(VENV)/.dev
	$(call run,3,sweep)

sweep-backbones: $(VENV)/.dev $(TRL)/.done
	$(call run,1,backbones)

test-newest: $(NEWEST)/.test
	$(call run,3,plain,core) PYTEST='$(NEWEST)/bin/python -m pytest --quiet'

# The environment needs JAX's CUDA plugin.
test-gpu: $(VENV)/.dev
	$(PYTEST) --gpu -m gpu

gpu-wheels: | $(BIN)/pip
	rm -rf $(WHEELS)
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_$(GPU_MACHINE) --platform manylinux_2_28_$(GPU_MACHINE) \
		--constraint constraints.txt --requirement benchmarks/gpu_wheels.txt --dest $(WHEELS)

# It needs no network. Its environment has the wheels and this package, in front of PYTHON's own.
gpu-report:
	@test -d $(WHEELS) || { echo "Run make gpu-wheels first, and bring $(WHEELS) along."; exit 2; }
	$(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.USER_SITE, sep="\n")' \
		> "$$($(GPU_VENV)/bin/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
	$(OFFLINE_INSTALL) $(WHEELS)/*.whl
	$(OFFLINE_INSTALL) --no-build-isolation --editable .
	TOY=$(TOY) $(GPU_VENV)/bin/python benchmarks/gpu_report.py

fuzz: $(VENV)/.dev
	status=0; for engine in $(ENGINES); do \
		$(BIN)/python -m tests.fuzz --engine $$engine $(ARGS) || status=1; done; exit $$status

# Status 5 says that the draw has left this engine none of the group.
group-%:
	$(environment$(suffix $*)) $(PYTEST) --engine $(basename $*) --draw '$(DRAW)' $(options$(suffix $*)) \
		-m '$(marks$(suffix $*))$(if $(ONLY), and $(ONLY))' $(ARGS) $(if $(findstring drawn,$(ONLY)),|| test $$? = 5)

pytest-%: $(VENV)/.dev
	$(PYTEST) --engine $* $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.benchmarks $(CUDA)/.done $(TRL)/.done
	$(BIN)/python benchmarks/speed.py
	$(environment.cuda) $(BIN)/python benchmarks/for_gpus.py
	$(environment.cuda) $(BIN)/python benchmarks/scale.py
	$(environment.cuda) $(BIN)/python benchmarks/hybrid.py
	$(environment.cuda) $(BIN)/python benchmarks/experts.py
	$(environment.cuda) $(BIN)/python benchmarks/context.py
	$(environment.cuda) $(BIN)/python benchmarks/pipelines.py
	$(environment.cuda) $(BIN)/python benchmarks/auto_sizes.py
	$(environment.cuda) $(BIN)/python benchmarks/lora.py
	$(environment.cuda) $(BIN)/python benchmarks/starts.py
	$(environment.cuda) $(BIN)/python benchmarks/attention.py
	$(environment.cuda) $(BIN)/python benchmarks/post_training.py
	$(environment.cuda) $(BIN)/python benchmarks/limits.py
	$(environment.cuda) $(BIN)/python benchmarks/estimates.py
	$(BIN)/python benchmarks/embeddings.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/hugging_face.py
	$(BIN)/python benchmarks/relayout.py
	$(BIN)/python benchmarks/planner.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that has been installed.
$(addprefix $(VENV)/.,jax tensorflow dev benchmarks): $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@

# Compiling needs only these few of the wheels that the cuda extra brings.
$(CUDA)/.done: constraints.txt | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(CUDA) jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
	touch $@

# About 1 GB where pip finds PyTorch's CPU build, and several with its CUDA build.
$(TRANSFORMERS)/.done: constraints.txt | $(BIN)/pip
	rm -rf $(TRANSFORMERS)
	$(INSTALL) --target $(TRANSFORMERS) torch transformers peft
	touch $@

$(TRL)/.done: $(TRANSFORMERS)/.done
	rm -rf $(TRL)
	$(INSTALL) --target $(TRL) datasets
	$(INSTALL) --no-deps --target $(TRL) trl
	touch $@

$(NEWEST)/.test: pyproject.toml constraints-newest.txt
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile --constraint constraints-newest.txt --editable '.[test]'
	touch $@
