"""Read what a batched pipeline yields."""


def batches(pipeline, **options):
    with pipeline.load(**{"workers": 0, **options}) as loader:
        return list(loader)


def column(pipeline, name, **options):
    """One value per row, over a whole epoch."""
    return [value for batch in batches(pipeline, **options) for value in batch[name]]
