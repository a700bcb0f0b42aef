package adapter

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func TestTheServersKnowWhetherSyncIsInStep(t *testing.T) {
	f := start(t)
	berth := servertest.StartWith(t, servertest.Options{AdminSecret: "admin"})
	token := api.Token{Name: "nomad", Role: api.RoleAdapter}
	token.Secret = berth.Token(t, token)
	sync := New(Config{Berth: berth.ClientFor(t, token.Secret), Nomad: f.adapter.Nomad, Poll: 100 * time.Millisecond, Log: slog.New(slog.DiscardHandler)})
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- sync.Run(ctx) }()
	says := func(want string) {
		t.Helper()
		lab.Eventually(t, "the doctor", func() error {
			listed, err := berth.Client.Adapters(t.Context())
			findings, _ := doctor.Adapters(t.Context(), berth.Client)
			if got := fmt.Sprint(findings); len(listed) != 1 || !strings.Contains(got, want) {
				return fmt.Errorf("it says %s of %v (%s), want %s", got, listed, fmt.Sprint(err), want)
			}
			return nil
		})
	}
	setDown := func(down bool) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.down = down
	}
	says("[]")
	setDown(true)
	says("adapter nomad.default.east is out of step: asking Nomad")
	setDown(false)
	says("[]")

	// After a loss of data, the token is made again.
	must(t, berth.Client.RevokeToken(t.Context(), token.Name))
	says("has been silent")
	_, err := berth.Client.PutToken(t.Context(), token)
	must(t, err)
	says("[]")

	stop()
	must(t, <-ended)
	if listed, err := berth.Client.Adapters(t.Context()); err != nil || listed[0].Problem != "it has stopped" {
		t.Errorf("after a stop, the servers have %+v, %v", listed, err)
	}
}
