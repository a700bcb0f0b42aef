//go:build e2e && linux

package grow_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/wait"
)

// play connects a player to each game of a host, and the office to each admin port.
// The test fails if one is cut off before leave.
func (h *host) play() (leave func()) { return h.playOn(h.games()) }

func (h *host) playOn(claims []api.Claim) (leave func()) {
	t := h.site.t
	ctx, cancel := context.WithCancel(context.Background())
	var playing sync.WaitGroup
	for _, c := range claims {
		for port, from := range map[string]*lab.Host{"game": h.site.outsider, "admin": h.site.office} {
			conn, err := from.Dial(ctx, "tcp", h.endpoint(c, port))
			must(t, err)
			playing.Go(func() {
				defer func() { _ = conn.Close() }()
				for more := true; more; {
					more = wait.For(ctx, 50*time.Millisecond) // so one exchange follows the end
					_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
					_, sent := conn.Write([]byte("move"))
					_, got := io.ReadFull(conn, make([]byte, 4))
					if err := errors.Join(sent, got); err != nil {
						t.Errorf("a player of %s at port %s was cut off: %v", c.Name, port, err)
						return
					}
				}
			})
		}
	}
	leave = sync.OnceFunc(func() {
		cancel()
		playing.Wait()
	})
	t.Cleanup(leave)
	return leave
}

// besiege has the outsider try the first private ports of the hosts, until the test ends.
func (s *site) besiege(hosts ...*host) {
	var trying sync.WaitGroup
	for _, h := range hosts {
		for port := 7100; port < 7104; port++ {
			trying.Go(func() {
				for address := fmt.Sprint(h.address, ":", port); wait.For(s.t.Context(), 20*time.Millisecond); {
					if connects(s.outsider, address, 100*time.Millisecond) {
						s.t.Errorf("the outsider got in at %s", address)
						return
					}
				}
			})
		}
	}
	s.t.Cleanup(trying.Wait)
}

// separate drops the servers' traffic to and from a host, and leaves its players alone.
func (h *host) separate() (mend func()) {
	nft := lab.Peer(h.site.t, "nft")
	h.Run(nft, `add table ip cut; add chain ip cut in { type filter hook input priority 0; }; add rule ip cut in iif != lo ip saddr 10.0.0.20-10.0.0.99 drop`)
	return func() { h.Run(nft, "delete table ip cut") }
}
