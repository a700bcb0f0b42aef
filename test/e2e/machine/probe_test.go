//go:build e2e && linux

package machine_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// addresses returns the guest's ports in both families.
func addresses(ports ...int) (list []string) {
	for _, port := range ports {
		list = append(list, net.JoinHostPort(guest4, fmt.Sprint(port)), net.JoinHostPort(guest6, fmt.Sprint(port)))
	}
	return list
}

func connect(from *lab.Host, address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

// reaches waits until a host connects to each of the guest's ports.
func (g *guest) reaches(t *testing.T, from *lab.Host, ports ...int) {
	t.Helper()
	for _, address := range addresses(ports...) {
		g.eventually(t, "the "+from.Name+" to reach "+address, func() error { return connect(from, address) })
	}
}

// probed calls the ports from outside, ten times a second, while during runs. It
// returns those that answered. A refusal counts: that packet passed the firewall,
// and would have got in had the service been quicker.
func (g *guest) probed(during func(), ports ...int) []string {
	var mu sync.Mutex
	answers := map[string]bool{}
	var calls sync.WaitGroup
	round := func() {
		for _, address := range addresses(ports...) {
			calls.Go(func() {
				err := connect(g.outside, address)
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					answers[address+" open"] = true
				} else if errors.Is(err, syscall.ECONNREFUSED) {
					answers[address+" refused"] = true
				}
			})
		}
	}
	func() {
		done := make(chan struct{})
		defer calls.Wait()
		defer close(done) // also if during ends the test
		calls.Go(func() {
			for tick := time.Tick(100 * time.Millisecond); ; {
				select {
				case <-tick:
					round()
				case <-done:
					round()
					return
				}
			}
		})
		during()
	}()
	return slices.Sorted(maps.Keys(answers))
}

// keepsOut checks that no private port answers the outside while during runs.
func (g *guest) keepsOut(t *testing.T, during func()) {
	t.Helper()
	if answers := g.probed(during, private()...); len(answers) > 0 {
		t.Errorf("the outside got past the firewall: %q", answers)
	}
}

func private() []int { return []int{workloadPort, plainPort, dropInPort, containerPort} }
