# For screening the steps of a long-running agent.
name: supervise
instruction: Decide whether this agent should carry on, be steered or be stopped.
fallback: STEER
decisions:
  CONTINUE: {description: The run is on track}
  STEER: {description: The run needs guidance}
  ABORT: {description: The run will not recover}
