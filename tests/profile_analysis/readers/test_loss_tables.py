"""One refused file fails a `diff`, so tables of losses are read leniently and other files are passed over."""

import pytest

from profile_analysis.readers.inputs import _read_file
from rankwatch._internal.formats.readers import ForeignFileError


def losses(tmp_path, text):
    (tmp_path / "file").write_text(text)
    warnings = []
    [one] = [one for one in _read_file(tmp_path / "file", warnings, lambda _: None) if one.name == "loss"]
    return list(zip(one.step.tolist(), one.values.tolist(), strict=True)), warnings


@pytest.mark.parametrize(
    "text",
    [
        "_step,global_step,loss\n0,10,0.5\n1,20,0.25\n",
        "_step,step,loss\n0,10,0.5\n1,20,0.25\n",
        "step [n],loss [nats]\n10,0.5\n20,0.25\n",
        "step,loss,step,grad_norm\n10,0.5,10,1\n20,0.25,20,1\n",
        "step,loss,step\n10,0.5\n20,0.25,20\n",
        "step,loss\n10,0.5\n20,0.25" + "\0" * 4096,
        "step,train/loss,train_loss\n10,0.5,\n20,,0.25\n",
        "step,loss,lr\n10,0.5,1\n#15,0.4,1\n20,0.25,1\n",
        "run,step,loss\n#1,10,0.5\n#1,20,0.25\n",
        "step,loss\n10.5,0.5\n20,0.25\n",
        "step;loss\n10;0,5\n20;0.250\n",
        "step,loss\n10,0.5\nstep,loss,lr\n20,0.25\n,mean\n",
        "step,loss,lr\n10,0.5,1\n20,0.25\n\n",
        "step,loss,note\n10,0.5," + "x" * 131_060 + "\n20,0.25,\n",
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_an_untidy_table_is_read(tmp_path, text):
    assert losses(tmp_path, text) == ([(10, 0.5), (20, 0.25)], [])


def test_a_cell_that_could_hide_rows_is_read_with_a_warning(tmp_path):
    points, [warning] = losses(tmp_path, 'step,loss,note\n10,0.5,"a, b,\nc, d"\n20,0.25,\n')
    assert points == [(10, 0.5), (20, 0.25)] and "line 2 has several lines" in warning


@pytest.mark.parametrize(
    "text",
    [
        "pass\n" * 20 + 'w.writerow(["epoch", "step", "loss", "lr"])\nw.writerow([e, s, loss, lr])\n',
        "started\n" * 10 + "args: batch, step, loss, lr\nready, set, go\n",
        "Notes\n" * 10 + "| step | loss |\n|---|---|\n| 1 | 0.5 |\n",
        "args: batch, step, loss, lr\nstarted\n",
        "_step,loss\n0,0.5\n",
        "step,loss\n",
    ],
)
def test_another_kind_of_file_is_foreign(tmp_path, text):
    with pytest.raises(ForeignFileError):
        losses(tmp_path, text)
