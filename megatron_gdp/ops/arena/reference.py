"""The eager twins of the copies."""

from torch import Tensor

from ..paths.reference import unpack_route


def copy_rows(words: Tensor, pieces: Tensor, pairs: Tensor) -> None:
    rows = pairs.tolist()
    for start, stride, size in pieces.tolist():
        for source, target in rows:
            words.narrow(0, start + target * stride, size).copy_(words.narrow(0, start + source * stride, size))


def keep_paths(words: Tensor, pieces: Tensor, moves: Tensor, pages: Tensor | None) -> None:
    def piece_at(slot: int, position: int, start: int, ring: int, stride: int, size: int) -> Tensor:
        home = slot if pages is None else int(pages[slot, position // ring])
        return words.narrow(0, start + (home * ring + position % ring) * stride, size)

    for slot, position, route, length in moves.tolist():
        for depth, draft in enumerate(unpack_route(route, length)):
            for piece in pieces.tolist() if draft != depth else ():
                piece_at(slot, position + depth, *piece).copy_(piece_at(slot, position + draft, *piece))
