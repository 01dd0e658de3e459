name: route
instruction: Who should handle this request?
fallback: DELEGATE
decisions:
  ANSWER_LOCALLY: {description: Simple enough to answer here}
  DELEGATE: {description: Hand over to a stronger model or a person}
  REFER_TO_REGULATION: {description: Look up the rule before answering}
