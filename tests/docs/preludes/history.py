accuracy, batch_tokens, ids = 0.9, 4096, [3, 1, 2]
