// Two actors written with Dapr's Go SDK. One holds a streaming subscription, and one uses the router app.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/http"
	"os"
	"path"
	"sync"
	"sync/atomic"

	"github.com/dapr/go-sdk/actor"
	dapr "github.com/dapr/go-sdk/client"
	daprhttp "github.com/dapr/go-sdk/service/http"
	"github.com/go-chi/chi/v5"
)

var (
	host    = fmt.Sprintf("go-%08x", rand.Uint32())
	streams sync.Map // A *stream for each worker id that holds a subscription.
)

type stream struct {
	cancel       context.CancelFunc
	handledCount atomic.Int64
}

type Record struct {
	Status string `json:"status"`
}

type Reply struct {
	Host      string `json:"host"`
	Healed    bool   `json:"healed"`
	Listening bool   `json:"listening"`
	Running   bool   `json:"running"`
}

type Worker struct {
	actor.ServerImplBaseCtx
}

func (w *Worker) Type() string { return "WorkerActor" }

func (w *Worker) Start(ctx context.Context) (*Reply, error) {
	if err := w.save(ctx, "running"); err != nil {
		return nil, err
	}
	return &Reply{Host: host, Listening: true, Running: true}, subscribe(w.ID())
}

func (w *Worker) Stop(ctx context.Context) (*Reply, error) {
	if err := w.save(ctx, "stopped"); err != nil {
		return nil, err
	}
	unsubscribe(w.ID())
	return &Reply{Host: host}, nil
}

// Touch does the self-heal, because this SDK has no activation hook.
func (w *Worker) Touch(ctx context.Context) (*Reply, error) {
	if listening(w.ID()) {
		return &Reply{Host: host, Listening: true, Running: true}, nil
	}
	var record Record
	found, err := w.GetStateManager().Contains(ctx, "keepalive")
	if found {
		err = w.GetStateManager().Get(ctx, "keepalive", &record)
	}
	if err != nil || record.Status != "running" {
		return &Reply{Host: host}, err
	}
	return &Reply{Host: host, Healed: true, Listening: true, Running: true}, subscribe(w.ID())
}

func (w *Worker) save(ctx context.Context, status string) error {
	if err := w.GetStateManager().Set(ctx, "keepalive", Record{status}); err != nil {
		return err
	}
	return w.SaveState(ctx)
}

func listening(id string) bool {
	_, found := streams.Load(id)
	return found
}

func subscribe(id string) error {
	if listening(id) {
		return nil
	}
	client, err := dapr.NewClient() // The SDK returns one shared client.
	if err != nil {
		return err
	}
	// The stream outlives the call that opens it, so it cannot use that call's context.
	ctx, cancel := context.WithCancel(context.Background())
	subscription, err := client.Subscribe(ctx, dapr.SubscriptionOptions{PubsubName: "pubsub", Topic: "to-" + id})
	if err != nil {
		cancel()
		return err
	}
	held := &stream{cancel: cancel}
	streams.Store(id, held)
	go func() {
		defer cancel()
		defer streams.CompareAndDelete(id, held)
		for {
			message, err := subscription.Receive()
			if err != nil || message.Success() != nil {
				return
			}
			held.handledCount.Add(1)
		}
	}()
	return nil
}

func unsubscribe(id string) {
	if held, found := streams.LoadAndDelete(id); found {
		held.(*stream).cancel()
	}
}

type Device struct {
	actor.ServerImplBaseCtx
}

func (d *Device) Type() string { return "Device" }

func (d *Device) Subscribe(ctx context.Context) (any, error) {
	client, err := dapr.NewClient()
	if err != nil {
		return nil, err
	}
	topic := map[string]any{"pubsub": "pubsub", "name": "commands", "match": map[string]string{"subject": d.ID()}}
	body := map[string]any{"method": "OnCommand", "topics": []any{topic}}
	path := "subscriptions/Device/" + d.ID()
	_, err = client.InvokeMethodWithCustomContent(ctx, "keepalive-router", path, "PUT", "application/json", body)
	return nil, err
}

// OnCommand has two results, because the SDK ignores the error of a method that returns nothing else.
func (d *Device) OnCommand(ctx context.Context, event struct{ Data string }) (any, error) {
	return nil, executeCommand(d.ID(), event.Data)
}

func executeCommand(deviceID, command string) error {
	file, err := os.OpenFile(os.Getenv("HANDLED_LOG"), os.O_APPEND|os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := json.NewEncoder(file).Encode([]any{deviceID, command, 0}); err != nil {
		return err
	}
	if command == "poison" {
		return errors.New("this command is poison")
	}
	return nil
}

// onDeactivate replaces the hook that this SDK lacks. Dapr deactivates with DELETE /actors/TYPE/ID.
func onDeactivate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodDelete && path.Dir(r.URL.Path) == "/actors/WorkerActor" {
			unsubscribe(path.Base(r.URL.Path))
		}
		next.ServeHTTP(w, r)
	})
}

// subscriptions reports the number of messages that each subscribed worker has received.
func subscriptions(w http.ResponseWriter, _ *http.Request) {
	handledCount := map[string]int64{}
	streams.Range(func(id, held any) bool {
		handledCount[id.(string)] = held.(*stream).handledCount.Load()
		return true
	})
	json.NewEncoder(w).Encode(handledCount)
}

func main() {
	router := chi.NewRouter()
	router.Use(onDeactivate)
	router.Get("/subscriptions", subscriptions)
	service := daprhttp.NewServiceWithMux("127.0.0.1:"+os.Getenv("APP_PORT"), router)
	service.RegisterActorImplFactoryContext(func() actor.ServerContext { return &Worker{} })
	service.RegisterActorImplFactoryContext(func() actor.ServerContext { return &Device{} })
	log.Fatal(service.Start())
}
