"""Readers and writers for video files, image sequences and raw YUV."""

from tokenmixers.errors import translate_import_error

with translate_import_error(__name__, "experiments"):
    import av  # noqa: F401
    import natsort  # noqa: F401
    import PIL  # noqa: F401
