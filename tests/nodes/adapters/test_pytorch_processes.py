"""`join` beside PyTorch's own processes: the workers of a DataLoader."""

import textwrap

import pytest
from support.joining import serving

LOADERS = """
    import torch, syncline
    from torch.utils.data import DataLoader, TensorDataset

    if __name__ == "__main__":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = torch.nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        data = TensorDataset(torch.linspace(-1, 1, 80)[:, None])
        with syncline.join(model, every=3) as run:
            for method in ("fork", "spawn", "fork"):
                for (x,) in DataLoader(data, 8, True, num_workers=1, multiprocessing_context=method):
                    loss = (model(x.to(device)) - 3).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    run.step(len(x), loss)
"""


def test_dataloader_workers_under_fork_and_spawn_leave_the_run_alone(tmp_path):
    path = tmp_path / "loaders.py"
    path.write_text(textwrap.dedent(LOADERS))
    with serving() as hub, hub.start(path) as script:
        script.output()
        final = hub.pull()
    assert (final.version, final.weight) == (10, 240)
    assert final["bias"][0] == pytest.approx(3, abs=0.01)
