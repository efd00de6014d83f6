# Every target sets up what it needs inside this folder. NEXT=1 picks the newest Airflow and pydantic-ai.
PYTHON ?= python3
SUFFIX := $(if $(NEXT),-next)
VENV := .venv$(SUFFIX)
# code-mode pins one pydantic-ai, so it stays out of the environment that has the newest.
NEXT_PARTS := --group test $(addprefix --extra ,a2a anthropic bedrock cascade docker evals files google mcp modal sql)
ALL_PARTS := --group test --group lint --group chaos --group mutants --all-extras
DATABASE_PARTS := --group test --group databases --extra files --extra sql
READY := $(VENV)/.ready

export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export AIRFLOW_HOME := $(CURDIR)/.local/airflow$(SUFFIX)
export AIRFLOW_CONFIG := $(AIRFLOW_HOME)/airflow.cfg
export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN := sqlite:///$(AIRFLOW_HOME)/airflow.db
export AIRFLOW__CORE__DAGS_FOLDER := $(CURDIR)/dags
export AIRFLOW__CORE__LOAD_EXAMPLES := False
export AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION := False
export PYDANTIC_AI_NO_VERSION_CHECK := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui quick test cluster database-tools databases kubernetes mutants lint bench chaos shell constraints bubblewrap

demo: $(AIRFLOW_HOME)/.ready bubblewrap
	@$(VENV)/bin/python scripts/check-sandbox
	@$(VENV)/bin/python scripts/demo .local/demo.log

ui: $(AIRFLOW_HOME)/.ready bubblewrap
	@scripts/ui

quick: $(READY) bubblewrap
	$(VENV)/bin/pytest --quiet --numprocesses 2 --dist worksteal --select quick $(ARGS)

# Four processes even on two cores, since the tests on a real Airflow often wait.
test: $(READY) .local/wheels/.ready bubblewrap
	$(VENV)/bin/pytest --numprocesses 4 --dist loadgroup -m 'not cluster and not lint $(if $(NEXT),and airflow)' $(ARGS)

cluster: $(READY) bubblewrap
	$(VENV)/bin/pytest --numprocesses 4 --dist loadgroup -m 'cluster $(if $(NEXT),and airflow)' tests/e2e $(ARGS)

database-tools: .venv-databases/.ready .local/azurite/.ready .local/pgvector/.ready
	@scripts/need postgresql mariadb-server

databases: database-tools bubblewrap
	.venv-databases/bin/pytest --numprocesses 2 --dist loadgroup --all-databases tests/databases tests/test_storage.py $(ARGS)

kubernetes: $(READY) bubblewrap
	scripts/with-kubernetes $(VENV)/bin/pytest --numprocesses 2 tests/sandbox/backends/test_kubernetes.py $(ARGS)

mutants: $(READY) bubblewrap
	$(VENV)/bin/python -m tests.mutants $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/pytest --quiet -m lint tests/test_types.py

# The peer is compiled when it is installed. An editable install is not.
bench: $(READY) .local/wheels/.ready .venv-ours/.ready .venv-peer/.ready .venv-fenic/.ready .venv-docetl/.ready .venv-bargain/.ready bubblewrap
	@scripts/need zstd postgresql redis-server
	$(VENV)/bin/python -m compileall -q airflow_provider_agents alias
	$(VENV)/bin/python -m tests.benchmarks $(ARGS)

chaos: $(READY) bubblewrap
	@scripts/need postgresql redis-server
	$(VENV)/bin/python -m tests.chaos $(ARGS)

# A shell in which `airflow` is this folder's Airflow.
shell: $(AIRFLOW_HOME)/.ready bubblewrap
	@$${SHELL:-sh}

PIN := $(VENV)/bin/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate $(ARGS) pyproject.toml
constraints: $(VENV)/bin/uv
	$(PIN) $(ALL_PARTS) --output-file constraints.txt
	echo 'apache-airflow>=3.4.0b1' | $(PIN) - $(NEXT_PARTS) --output-file constraints-next.txt
	$(PIN) $(DATABASE_PARTS) --output-file constraints-databases.txt

bubblewrap:
	@scripts/need-bubblewrap

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet uv

# An editable install copies alias/, and does not link it.
$(READY): $(VENV)/bin/uv $(wildcard alias/*.py) pyproject.toml constraints$(SUFFIX).txt
	@echo "Installing Airflow and the project's tools in $(VENV). The first time, this takes a few minutes."
	@$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV) --constraint constraints$(SUFFIX).txt \
		--requirement pyproject.toml --editable . $(if $(NEXT),$(NEXT_PARTS),$(ALL_PARTS))
	touch $@

# What the analyst's example installs, for the Python that a local sandbox has.
.local/wheels/.ready: | $(READY) bubblewrap
	$(VENV)/bin/python -m pip --python /usr/bin/python3 download --quiet --only-binary :all: --dest $(@D) pandas matplotlib
	touch $@

# mysqlclient has no wheel, and is compiled.
.venv-databases/.ready: $(VENV)/bin/uv $(wildcard alias/*.py) pyproject.toml constraints-databases.txt
	@scripts/need gcc pkg-config libmariadb-dev
	$(VENV)/bin/uv venv --quiet --allow-existing --python $(VENV)/bin/python $(@D)
	$(VENV)/bin/uv pip install --quiet --python $(@D) --constraint constraints-databases.txt \
		--requirement pyproject.toml --editable . $(DATABASE_PARTS)
	touch $@

# Debian 12 has no pgvector. Without micromamba, its tests are skipped.
.local/pgvector/.ready:
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge postgresql pgvector && touch $@; fi

.local/azurite/.ready:
	@command -v npm >/dev/null || scripts/need npm
	npm install --silent --no-audit --no-fund --prefix $(@D) azurite@3.35.0
	touch $@

# To be measured, each provider has an environment with nothing else in it, on the same Airflow and pydantic-ai.
.venv-ours/.ready: WHAT := --editable .
.venv-peer/.ready: WHAT := 'apache-airflow-providers-common-ai[openai]==1.0.0'
.venv-ours/.ready .venv-peer/.ready: $(READY)
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(@D)
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(@D) --constraint constraints.txt apache-airflow $(WHAT)
	touch $@

# The peers for tables need no Airflow. fenic imports httpx and tqdm, and does not declare them.
.venv-fenic/.ready: WHAT := fenic==0.13.0 httpx tqdm
.venv-docetl/.ready: WHAT := docetl==0.3.0
.venv-bargain/.ready: WHAT := bargain==0.1.3 scikit-learn
.venv-fenic/.ready .venv-docetl/.ready .venv-bargain/.ready: $(VENV)/bin/uv
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(@D)
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(@D) $(WHAT)
	touch $@

$(AIRFLOW_HOME)/.ready: $(READY)
	@echo "Making Airflow's database in $(@D)."
	@mkdir -p $(@D)
	@$(VENV)/bin/airflow db migrate >$(@D)/migrate.log 2>&1 || { cat $(@D)/migrate.log; exit 1; }
	@touch $@
