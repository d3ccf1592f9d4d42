import json
import struct

import pytest

_BLOCK, _HEADER = 32768, 7


def _records(data):
    """An offline run's file is a LevelDB log: a header, then checksummed fragments that never span a block."""
    from wandb.proto.wandb_internal_pb2 import Record  # the GPU check runs tests where wandb is not installed

    at, whole = _HEADER, b""
    while at + _HEADER <= len(data):
        if -at % _BLOCK < _HEADER:
            at += -at % _BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(whole)
            whole = b""


@pytest.fixture
def wandb_runs():
    """What the real client wrote for each run under a folder."""

    def read(path):
        records = list(_records(path.read_bytes()))
        run = next(record.run for record in records if record.HasField("run"))
        items = [item for record in records for item in record.history.item]
        return {
            "id": run.run_id,
            "group": run.run_group,
            "losses": [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)],
            "exit_code": next(record.exit.exit_code for record in records if record.HasField("exit")),
        }

    return lambda folder: [read(path) for path in folder.glob("wandb/offline-run-*/*.wandb")]
