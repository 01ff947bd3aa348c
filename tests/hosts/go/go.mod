module worker

go 1.27

require (
	github.com/dapr/go-sdk v1.12.0
	github.com/go-chi/chi/v5 v5.5.0
)
