//go:build e2e

package nft

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
)

// An agent replaces the table at its start. For some microseconds, the old one's rules then still run.
func TestAPortsOwnSourcesHoldWhileTheTableIsReplaced(t *testing.T) {
	lan, node, own, other := lab.NewNetwork(t), lab.NewHost(t, "node"), lab.NewHost(t, "own"), lab.NewHost(t, "other")
	lan.Join(node, "10.0.0.1/8")
	lan.Join(own, "10.2.0.5/8")
	lan.Join(other, "10.1.0.5/8")
	r, err := api.Range{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}, Allow: []api.Source{"10.1.0.0/24"}, Permit: []api.Source{api.AnySource}}.Normalize()
	rules := firewall.NewRules(api.Node{Address: netip.MustParseAddr("10.0.0.1")}, []api.Range{r}, nil)
	rules.Update(nil, []api.Claim{{Name: "a", Ports: []api.Port{{Name: "p", HostPort: 7100, Protocol: api.UDP, Allow: []api.Source{"10.2.0.5"}}}}})
	k := Kernel{log: slog.Default(), plan: plan{rules: rules}}
	var port *net.UDPConn
	err = errors.Join(err, node.Do(func() (err error) {
		if port, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 7100}); err == nil {
			k.writer, err = dial()
		}
		return err
	}))
	wanted, errWanted := own.Dial(t.Context(), "udp", "10.0.0.1:7100")
	unwanted, errUnwanted := other.Dial(t.Context(), "udp", "10.0.0.1:7100")
	if err := errors.Join(err, errWanted, errUnwanted); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _, _ = port.Close(), wanted.Close(), unwanted.Close() }()
	defer k.writer.close()
	if err := k.rebuild(); err != nil {
		t.Fatal(err)
	}

	var done atomic.Bool
	replaced := make(chan error, 1)
	go func() {
		var err error
		for range 200 {
			err = errors.Join(err, k.rebuild())
			time.Sleep(2 * time.Millisecond)
		}
		done.Store(true)
		replaced <- err
	}()
	for got := make([]byte, 1); !done.Load() && !t.Failed(); {
		_, errUnwanted := unwanted.Write([]byte("u"))
		_, errWanted := wanted.Write([]byte("w"))
		err := errors.Join(errUnwanted, errWanted, port.SetReadDeadline(time.Now().Add(lab.Patience/4)))
		if _, errRead := port.Read(got); err != nil || errRead != nil || got[0] != 'w' {
			t.Errorf("the port got %q, with %v", got, errors.Join(err, errRead))
		}
	}
	if err := <-replaced; err != nil {
		t.Fatal(err)
	}
}
