def original():
    import keras
    from keras import layers
    keras.utils.set_random_seed(0)
    stack = [keras.Input((6, 5, 3))]
    for _ in range(4):
        stack += [layers.Conv2D(3, 3, padding="same", bias_initializer="normal")]
        stack += [layers.BatchNormalization(), layers.ELU()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(2)])


_factory = original


def build(settings):
    import keras
    import numpy

    keras.backend.clear_session()  # so that unnamed layers get the same names each time
    model = _factory()
    if not model.built:
        model(numpy.zeros((2, 6, 5, 3), 'float32'))
    return model
