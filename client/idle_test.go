package client

import (
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

type closable struct {
	net.Conn
	closed atomic.Bool
}

func (c *closable) Close() error {
	c.closed.Store(true)
	return nil
}

func TestEachConnectionIsClosedAfterItsOwnIdleTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d direct
		var unused, used closable
		expect := func(after time.Duration, closed ...bool) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			if got := []bool{unused.closed.Load(), used.closed.Load()}; !slices.Equal(got, closed) {
				t.Fatalf("closed: got %v, want %v", got, closed)
			}
		}
		d.keep(&connection{socket: &unused})
		d.keep(&connection{socket: &used})
		expect(idleTimeout/2, false, false)
		d.keep(d.take())
		expect(idleTimeout/2, true, false)
		expect(idleTimeout/2, true, true)
		if d.take() != nil {
			t.Error("a closed connection is offered")
		}
	})
}
