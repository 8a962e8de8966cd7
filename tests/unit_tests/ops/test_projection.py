from megatron_gdp.ops.projection.tiles import ROW_LIMITS, TILES


def test_no_tile_waits_for_a_stage_that_it_has_not_requested():
    """A stage is refilled only after the next has arrived, so a ring of one would hang the GPU."""
    assert len(TILES) == len(ROW_LIMITS)
    for tile in (tile for line in TILES for tile in line if tile):
        assert min(tile.weight_stages, tile.input_stages) >= 2 and tile.window >= 1, tile
