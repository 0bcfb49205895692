"""How Keras numbers InceptionV3's layers, and what its stored config says."""

from porter.plugin import KERAS, Listing, Settings

from . import canonical

#: The units' numbers as `model.layers` has them, which is all that Keras 2's .weights.h5 says.
LAYER_ORDER = (
    0, 1, 2, 3, 4, 8, 6, 9, 5, 7, 10, 11, 15, 13, 16, 12, 14, 17, 18, 22, 20, 23, 19, 21, 24, 25, 27, 28, 26, 29,
    34, 35, 31, 36, 32, 37, 30, 33, 38, 39, 44, 45, 41, 46, 42, 47, 40, 43, 48, 49, 54, 55, 51, 56, 52, 57, 50, 53,
    58, 59, 64, 65, 61, 66, 62, 67, 60, 63, 68, 69, 72, 73, 70, 74, 71, 75, 80, 77, 81, 78, 79, 82, 83, 76, 84, 89,
    86, 90, 87, 88, 91, 92, 85, 93,
)  # fmt: skip
_UNIT_CHANNELS = [unit.shape[0] for unit in canonical.units()]
_CHANNELS = {
    "conv2d": _UNIT_CHANNELS,
    "batch_normalization": _UNIT_CHANNELS,
    "activation": _UNIT_CHANNELS,
    "max_pooling2d": [64, 192, 288, 768],
}
_ORDER = {
    "conv2d": [KERAS.numbered("conv2d", number) for number in LAYER_ORDER],
    "batch_normalization": [KERAS.numbered("batch_normalization", number) for number in LAYER_ORDER],
}


def standardise(listing: Listing) -> dict[str, str]:
    return KERAS.standardise(listing, channels=_CHANNELS, orders=[_ORDER])


def stated(listing: Listing, _: Settings) -> Settings | None:
    for pool in listing.keras_layers("AveragePooling2D").values():
        if list(pool.get("pool_size", ())) == [3, 3]:
            return {"pool_padding": "ignored" if pool["padding"] == "same" else "counted"}
    return None
