"""Where a plugin reads the learned speeds."""

from warmroute.core.prediction.speeds import LearnedSpeeds, learned_speeds

__all__ = ["LearnedSpeeds", "learned_speeds"]
