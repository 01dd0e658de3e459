"""`/v1/systemone`: the System One contract, answered by a checkpoint's trained questions."""
