name: triage
instruction: How urgently does this person need care?
fallback: REFER_TO_DOCTOR
decisions:
  EMERGENCY: {description: Needs care now}
  REFER_TO_DOCTOR: {description: Should see a doctor soon}
  SELF_CARE: {description: Can be managed at home}
