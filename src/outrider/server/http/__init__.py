"""The ASGI application: routes, authentication, admission, and sending replies."""
