package server_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/servertest"
)

// speaking passes requests to a server, with another protocol number. Without one, the server gives none either.
func speaking(t *testing.T, s *servertest.Server, protocol string, calls *atomic.Int64) string {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		r.Header.Set(api.ProtocolHeader, protocol)
		s.API.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	return proxy.URL
}

func TestAnAgentPassesOverAServerWhoseProtocolDoesNotFit(t *testing.T) {
	s := servertest.Start(t)
	for protocol, refusal := range map[string]string{"": "upgrade the servers before the agents", "0": "upgrade this agent"} {
		var calls atomic.Int64
		unfit := speaking(t, s, protocol, &calls)
		ask := func(servers ...string) error {
			berth, err := client.New(client.Config{Servers: servers, RetryFor: time.Millisecond})
			must(t, err)
			defer berth.Close()
			_, err = berth.Nodes(client.AsAgent(t.Context()))
			return err
		}
		if err := ask(unfit); err == nil || !strings.Contains(err.Error(), refusal) {
			t.Errorf("protocol %q gave %v", protocol, err)
		}
		for calls.Store(0); calls.Load() == 0; { // the client picks where it starts
			must(t, ask(unfit, s.URL))
		}
	}
}

func TestAnAgentThatDoesNotJoinIsToldToUpgrade(t *testing.T) {
	s := servertest.Start(t)
	s.AddNode(t, "n1", "10.0.0.1")
	berth, err := client.New(client.Config{Servers: []string{s.URL}, RetryFor: time.Millisecond})
	must(t, err)
	defer berth.Close()
	_, err = berth.Heartbeat(t.Context(), "n1", api.Heartbeat{})
	wantRefusal(t, err, api.CodeUnavailable, "upgrade this agent")
}
