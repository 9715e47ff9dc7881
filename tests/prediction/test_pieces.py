import weakref

import torch

from uqkernels.prediction import pieces


def test_no_piece_s_result_is_held_until_the_end(monkeypatch):
    """They would be scattered over the heap, which then grew by a megabyte for each token."""
    monkeypatch.setattr(pieces, "_PIECE", 6)
    x, results = torch.randn(11, 3), []

    def work(rows):
        assert sum(result() is not None for result in results) <= 1
        results.append(weakref.ref(result := rows.argmax(1)))
        return result

    assert torch.equal(pieces.in_pieces(work, 3, x), x.argmax(1))
    assert len(results) == 6
