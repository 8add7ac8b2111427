"""The shapes of real models, without their frameworks."""


def gpt_shapes(width=768, layers=12, vocabulary=50_257, context=1024):
    """By default, GPT-2's."""
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*linear, *((rows,) for rows, _ in linear), *[(width,)] * 4]
    return [(vocabulary, width), (context, width), *layer * layers, (width,), (width,)]
