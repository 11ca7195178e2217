"""Put raw images on the map: sensor models, terrain, and resampling on demand."""
