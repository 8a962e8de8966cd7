import re
import runpy
from pathlib import Path


def test_reward_rises_and_every_ratio_is_one(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/reinforce.py"))["main"]
    assert main(steps=12, base=4, digits=2, group=6) == 0
    rewards = re.findall(r"reward (\S+)  ratio exactly 1 for 48 of 48", capsys.readouterr().out)
    assert len(rewards) == 12
    assert float(rewards[0]) < 0.45 and sum(map(float, rewards[-3:])) / 3 > 0.7
