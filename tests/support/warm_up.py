"""Slow set-up that libraries do on first use.

The fork server imports this module once, so the processes that it forks need not repeat the work.
"""

import nets
import optuna
import runs  # noqa: F401

import autotune.api.tuning  # noqa: F401
from autotune.cpu.session import cpu_session
from autotune.ir.load import load_model
from autotune.report.html import page_template

load_model(nets.mlp())  # ONNX registers its schemas
cpu_session(nets.mlp().SerializeToString(), threads=1)  # ONNX Runtime registers its kernels
optuna.storages.RDBStorage("sqlite://").engine.dispose()  # Optuna imports SQLAlchemy and Alembic
page_template()
