"""How a model is cut up for Streaming DiLoCo."""


def deal(model, count):
    """Lists of whole parameters, as equal in size as can be."""
    fragments = [[] for _ in range(count)]
    for parameter in sorted(model.parameters(), key=lambda each: -each.numel()):
        min(fragments, key=lambda fragment: sum(each.numel() for each in fragment)).append(parameter)
    return fragments
