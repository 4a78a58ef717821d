"""The warp-level matrix-core schedule, written once against the instruction table: mma.sync, MFMA and WMMA."""
