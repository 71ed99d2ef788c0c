"""Fixed features for games with a still background. All that knows of sprites or balls is here."""

from sb3_sail.sprites.features import SpriteFeatures, shows_ball

__all__ = ["SpriteFeatures", "shows_ball"]
