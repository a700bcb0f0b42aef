// Package dockertest is a stand-in for Docker's engine. It serves the
// containers that a test gives it, in the API of Docker 20.10.
package dockertest

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
)

// Engine listens on Socket until its test ends.
type Engine struct {
	Socket string

	mu         sync.Mutex
	containers []container.Summary
	failing    bool
	details    details
	// announced is closed, and replaced, at each event.
	announced chan struct{}
}

// Container returns a running container that publishes its TCP port 80 in both IP families.
func Container(name string, hostPort uint16) container.Summary {
	c := container.Summary{ID: name, Names: []string{"/" + name}, State: container.StateRunning, Status: "Up 1 second"}
	for _, address := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		c.Ports = append(c.Ports, container.PortSummary{IP: address, PrivatePort: 80, PublicPort: hostPort, Type: "tcp"})
	}
	return c
}

// Start starts an engine without containers.
func Start(t testing.TB) *Engine {
	t.Helper()
	dir, err := os.MkdirTemp("", "docker") // the test's own may be too long for a socket's path
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	e := &Engine{Socket: filepath.Join(dir, "docker.sock"), announced: make(chan struct{}), details: details{bindings: map[string]network.PortMap{}}}
	listener, err := net.Listen("unix", e.Socket)
	if err != nil {
		t.Fatal(err)
	}
	routes := http.NewServeMux()
	e.routeDetails(routes)
	routes.HandleFunc("GET /v1.41/containers/json", e.list)
	routes.HandleFunc("GET /v1.41/events", e.events)
	server := &http.Server{Handler: routes}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	t.Cleanup(func() { _ = server.Close() })
	return e
}

// Set replaces the containers without an event, and ends a failure.
func (e *Engine) Set(containers ...container.Summary) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.containers, e.failing = containers, false
}

// Fail has the list answer with an error.
func (e *Engine) Fail() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.failing = true
}

// Announce sends an event to whoever listens.
func (e *Engine) Announce() {
	e.mu.Lock()
	defer e.mu.Unlock()
	close(e.announced)
	e.announced = make(chan struct{})
}

func (e *Engine) list(w http.ResponseWriter, _ *http.Request) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.failing {
		http.Error(w, "the stand-in fails", http.StatusInternalServerError)
		return
	}
	_ = json.NewEncoder(w).Encode(e.containers) // the caller may have gone
}

func (e *Engine) events(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	for {
		e.mu.Lock()
		announced := e.announced
		e.mu.Unlock()
		_ = http.NewResponseController(w).Flush()
		select {
		case <-announced:
			fmt.Fprintln(w, `{"Type":"container","Action":"start"}`)
		case <-r.Context().Done():
			return
		}
	}
}
