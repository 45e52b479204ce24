"""Cases that are whole layers or small models."""


def with_lengths(p, rnn):
    class Model(p.nn.Layer):
        def forward(self, sequence, lengths):
            return self.rnn(sequence, sequence_length=lengths)

    model = Model()
    model.rnn = rnn
    return model


def in_place(p):
    class Model(p.nn.Layer):
        def forward(self, a):
            b = self.linear(a)
            before = b * 2
            b[:, 1] = 0.0
            b[0] += before[1]
            return before, b

    model = Model()
    model.linear = p.nn.Linear(5, 3)
    return model


# Whole layers, exported as users do it, with paddle.jit.save.
LAYERS = {
    "lstm": lambda p, sequence: p.nn.LSTM(4, 3, 2, "bidirect"),
    "lstm_with_lengths": lambda p, sequence, lengths: with_lengths(p, p.nn.LSTM(4, 3)),
    "gru": lambda p, sequence: p.nn.GRU(4, 3, 2, "bidirect", time_major=True),
    "simple_rnn": lambda p, sequence: p.nn.SimpleRNN(4, 3, activation="relu"),
    "transformer": lambda p, sequence: p.nn.TransformerEncoderLayer(4, 2, 8),
    "in_place": lambda p, a: in_place(p),
}


def detector(p, head, image_size):
    """A convolution, a decoder, and then all that HTP cannot run."""
    features = p.F.conv2d(head, p.weight(16, 16, 1, 1))
    boxes, scores = p.vision.ops.yolo_box(features, image_size, [10, 13, 46, 60], 3, 0.01, 32)
    found = p.vision.ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), 0.1, 0.1, 10, 5)[0]
    found = p.static.nn.cond(found.sum() > 0, lambda: found + features.mean(), lambda: found * 2)
    counter = p.full([1], 0, "int64")
    found = p.static.nn.while_loop(lambda i, v: i < 3, lambda i, v: [i + 1, v * 2], [counter, found])[1]
    return [found, boxes]


REFUSED = {"detector": detector}
