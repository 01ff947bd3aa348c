{{ include "keepalive.disruptionBudget" .Release.Name }}
