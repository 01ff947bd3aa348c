"""The command `router`: an app that subscribes to topics on behalf of actors in any language."""
