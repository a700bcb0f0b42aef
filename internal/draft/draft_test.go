package draft_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/draft"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/platform/docker"
)

func ranges(t *testing.T, text string) string {
	t.Helper()
	file, err := config.Parse("berth.yaml", []byte(text))
	if err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	var all []string
	for _, r := range file.Ranges {
		all = append(all, fmt.Sprint(r.Name, "=", r.Ports, "/", r.Protocol, r.Allow))
	}
	return strings.Join(all, " ")
}

func TestADraftKeepsWhatServesAndLeavesSSHAlone(t *testing.T) {
	h := draft.Host{Docker: true, Programs: map[sockets.Socket]sockets.Program{}, Logins: api.Spans{{First: 2200, Last: 2200}}, Ephemeral: api.Span{First: 32768, Last: 60999}}
	listen := func(protocol api.Protocol, at string, name string, role sockets.Role) {
		address, socket := netip.MustParseAddrPort(at), sockets.Socket{Inode: uint32(len(h.Listeners) + 1)}
		h.Listeners = append(h.Listeners, sockets.Listener{Protocol: protocol, Address: address.Addr(), Port: api.HostPort(address.Port()), Socket: socket})
		h.Programs[socket] = sockets.Program{Name: name, Role: role}
	}
	listen(api.TCP, "0.0.0.0:22", "systemd", sockets.RoleOrdinary)
	listen(api.TCP, "0.0.0.0:2200", "dropbear", sockets.RoleOrdinary)
	listen(api.TCP, "10.0.0.1:2222", "sshd", sockets.RoleSSH)
	listen(api.TCP, "10.0.0.2:2222", "git", sockets.RoleOrdinary)
	listen(api.UDP, "0.0.0.0:4789", "", sockets.RoleTunnel)
	listen(api.TCP, "0.0.0.0:9999", "", sockets.RoleUnknown)
	listen(api.UDP, "0.0.0.0:68", "dhclient", sockets.RoleOrdinary)
	listen(api.TCP, "127.0.0.1:25", "exim", sockets.RoleOrdinary)
	listen(api.TCP, "0.0.0.0:443", "docker-proxy", sockets.RoleOrdinary)
	listen(api.TCP, "[::]:6379", "evil\n  - {name: x", sockets.RoleOrdinary)
	listen(api.TCP, "0.0.0.0:8000", "Rest", sockets.RoleOrdinary)
	publish := func(protocol string, port api.HostPort, at string) docker.Port {
		return docker.Port{Protocol: protocol, Published: true, Host: api.Span{First: port, Last: port}, HostIP: netip.MustParseAddr(at)}
	}
	h.Containers = []docker.Container{
		{Name: "shop_web", Ports: []docker.Port{publish("tcp", 80, "0.0.0.0"), publish("tcp", 443, "::"), publish("udp", 443, "0.0.0.0"), publish("tcp", 5432, "127.0.0.1")}},
		{Name: "twin", Ports: []docker.Port{publish("tcp", 80, "10.0.0.2")}},
		{Name: "forge", Ports: []docker.Port{publish("tcp", 2222, "10.0.0.3")}},
	}
	text := draft.File(h)
	const want = "forge=2222/tcp[any] shop-web=80,443/tcp[any] shop-web-2=443/udp[any] rest-2=8000/tcp[any] evil-name-x=6379/tcp[any] rest=other/[]"
	if got := ranges(t, text); got != want {
		t.Errorf("got  %s\nwant %s\n%s", got, want, text)
	}
	for _, line := range []string{"22/tcp: SSH", "2200/tcp: SSH", "2222/tcp: SSH", "9999/tcp: its program cannot be seen"} {
		if !strings.Contains(text, "#   "+line) {
			t.Errorf("it does not say %q:\n%s", line, text)
		}
	}
}

func TestADraftForAnIdleHostHasARangeToClaimFrom(t *testing.T) {
	if got := ranges(t, draft.File(draft.Host{})); got != "default=7000-7099/[]" {
		t.Errorf("got %s", got)
	}
}
