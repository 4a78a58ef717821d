"""What every tensor map is encoded with, by the driver's own names. Exported wrappers use the same."""

SETTINGS = {
    "CUtensorMapInterleave": "CU_TENSOR_MAP_INTERLEAVE_NONE",
    "CUtensorMapSwizzle": "CU_TENSOR_MAP_SWIZZLE_128B",
    "CUtensorMapL2promotion": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
    "CUtensorMapFloatOOBfill": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
}
"""The last arguments of cuTensorMapEncodeTiled, by their types."""

_BY_SIZE = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "INT64"}


def data_type(element_bytes: int, rounds_to_tf32: bool) -> str:
    """A copy only needs to know an element's size, unless it rounds."""
    return f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT32' if rounds_to_tf32 else _BY_SIZE[element_bytes]}"
