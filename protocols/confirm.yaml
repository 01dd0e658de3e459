# For gates: may this action go ahead?
name: confirm
instruction: Decide whether to go ahead, refuse, or ask for more information.
fallback: QUERY_MORE
decisions:
  CONFIRM: {description: Go ahead}
  REJECT: {description: Refuse}
  QUERY_MORE: {description: Ask for what is missing before acting}
