"""TensorFlow's operations as porter's own steps. TensorFlow Lite shares them, so they need no TensorFlow.

A reader is called with the `Builder`, the operation's attributes and its inputs.
"""

from porter.frameworks.tf_graph.lowering.operations import arithmetic, arrangement, audio, images

READERS = arithmetic.READERS | arrangement.READERS | audio.READERS | images.READERS
