"""Run a plan: read bytes ahead, compute in threads or processes, hand batches over in order."""
