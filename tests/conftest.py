import os

if not os.environ.get("SPANLOOM_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.update(
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)


def pytest_configure(config):
    if not config.getoption("numprocesses", None):  # the process that only hands tests out need not import torch
        config.pluginmanager.import_plugin("tests.fixtures")
