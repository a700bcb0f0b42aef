package up

import (
	"context"
	"log/slog"
	"os"
	"strings"
	"testing"
)

func TestTheCallerAndUpAgreeOnWhetherAReloadHasBegun(t *testing.T) {
	dir, err := os.MkdirTemp("", "up") // the test's own may be too long for a socket's path
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	t.Setenv("BERTH_RUN_DIR", dir)
	socket := serveSocket(slog.New(slog.DiscardHandler), nil, nil)
	defer socket.close()
	for begun, want := range map[bool]string{false: "nothing was changed", true: "it goes on"} {
		ctx, giveUp := context.WithCancel(t.Context())
		result := make(chan error)
		go func() {
			_, err := Reload(ctx, ReloadOptions{})
			result <- err
		}()
		req := <-socket.requests
		if begun {
			if err := req.confirm(); err != nil {
				t.Errorf("a caller that waits did not confirm: %v", err)
			}
		}
		giveUp()
		if err := <-result; err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if !begun && req.confirm() == nil {
			t.Error("a caller that has gone confirmed")
		}
		req.reply <- Reloaded{}
	}
}
