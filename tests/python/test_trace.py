import json
from collections import Counter

from reference import five_steps
from threads import train


def test_all_ranks_are_on_one_clock(tmp_path, device):
    settings = five_steps(tmp_path, "llama", device) | {"steps": 2, "pp": 3, "schedule": "zb-h1"}
    run = train(tmp_path / "run", trace=True, recompute=True, **settings)
    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    passes = [event for event in events if "block" in event["args"]]
    spans = {(e["args"]["step"], e["args"]["block"], e["name"]): e for e in passes}
    assert len(spans) == len(passes), "nothing is computed, or computed again, twice"

    blocks = [block for blocks in run.description["blocks_by_rank"] for block in blocks]
    counts = Counter(event["name"][0] for event in passes)
    assert counts["F"] == counts["I"] == counts["W"] == 2 * 6 * len(blocks) >= counts["R"] > 0
    assert {event["pid"] for event in passes} == {0, 1, 2}

    for step in (1, 2):
        order = [(block, "F3") for block in blocks] + [(block, "I3") for block in reversed(blocks)]
        ends = [spans[step, block, name]["ts"] + spans[step, block, name]["dur"] for block, name in order]
        assert ends == sorted(ends)
