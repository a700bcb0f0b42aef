package server_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/server"
	"github.com/berth/berth/internal/testkit/servertest"
)

func serve(handler http.Handler, method, path string, body io.Reader) *httptest.ResponseRecorder {
	recorder, req := httptest.NewRecorder(), httptest.NewRequest(method, "http://localhost"+path, body)
	req.Header.Set("Authorization", "Bearer "+adminSecret)
	handler.ServeHTTP(recorder, req)
	return recorder
}

func TestAServerWithoutTheStateIsAliveButNotReady(t *testing.T) {
	handler := server.New(server.Config{Registry: registry.New(nil, registry.Config{}), AdminSecret: func() string { return adminSecret }})
	for path, want := range map[string]int{"/healthz": 200, "/metrics": 200, "/readyz": 503, "/v1/ranges": 503, "/v1/claims": 503, "/v1/watch": 503} {
		if got := serve(handler, http.MethodGet, path, nil); got.Code != want {
			t.Errorf("%s: got %d %s, want %d", path, got.Code, got.Body, want)
		}
	}
}

func TestOverloadIsToldWhenToComeBack(t *testing.T) {
	handler := server.New(server.Config{Registry: servertest.Start(t).Registry, AdminSecret: func() string { return adminSecret }, MaxInFlight: 1})
	body, writer := io.Pipe()
	slow := make(chan int)
	go func() { slow <- serve(handler, http.MethodPut, "/v1/ranges/a", body).Code }()
	_, err := writer.Write([]byte(`{"ports":1}`))
	must(t, err)

	if got := serve(handler, http.MethodGet, "/v1/ranges", nil); got.Code != 503 || got.Header().Get("Retry-After") == "" {
		t.Errorf("got %d with headers %v", got.Code, got.Header())
	}
	if got := serve(handler, http.MethodGet, "/readyz", nil); got.Code != 200 {
		t.Errorf("a probe got %d", got.Code)
	}
	must(t, writer.Close())
	if first, next := <-slow, serve(handler, http.MethodGet, "/v1/ranges", nil).Code; first != 201 || next != 200 {
		t.Errorf("the slow request got %d, and the next %d", first, next)
	}
}

// net/http moves a connection's deadline around each request. If the
// connection is slow to follow, later requests on it arrive already cancelled.
func TestAPipeCarriesRequestAfterRequest(t *testing.T) {
	pipe := server.NewPipe()
	handler := server.New(server.Config{Registry: servertest.Start(t).Registry})
	go func() { _ = handler.Serve(t.Context(), pipe) }() // it ends with the test
	berth, err := client.New(client.Config{Servers: []string{"https://localhost"}, Transport: pipe.Transport(), RetryFor: -1})
	must(t, err)
	var callers errgroup.Group
	for range 8 {
		callers.Go(func() (err error) {
			for i := 0; i < 500 && err == nil; i++ {
				_, err = berth.Info(t.Context())
			}
			return err
		})
	}
	must(t, callers.Wait())
}
