"""The client for NDIF servers, through nnsight. `on_server` is the half that is sent."""
