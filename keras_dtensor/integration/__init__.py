"""Everything that changes Keras, and what is particular to KerasHub."""
