//go:build e2e && linux

package firewall_test

import (
	"testing"

	"github.com/berth/berth/api"
)

func TestShowCallsNoPortOpenThatNobodyMayReach(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start(append(standardRanges(), newRange("nobody", 7200, 7299)))
	d.says("claim a --port p,host=7100 --port q,host=7101,allow=none --port r,host=7102,allow=10.1.0.2 --port s,host=7200 --wait", "")
	d.says("firewall show", `RULE
7100 +tcp +any +tools +open
7101 +tcp +any +tools +only from this host
7102 +tcp +any +tools +only from 10.1.0.2/32
7200 +tcp +any +nobody +only from this host
$`)
}

func TestBannedAndDeniedPacketsCountAsTheRangesDrops(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	denying := newRange("denying", 7000, 7000, "any")
	denying.Deny = []api.Source{outside4}
	d.start([]api.Range{always(denying), always(newRange("own", 7001, 7001, "any")), always(newRange("all", 7002, 7002, "any")), newRange("quiet", 7003, 7003, "any")})
	serve(d.node, 7000, 7001, 7002)
	d.closed(d.outside, "udp 10.1.0.1:7000")
	d.says("ban "+outside4+" --range own --wait", "")
	d.closed(d.outside, "udp 10.1.0.1:7001")
	d.says("ban "+outside4+" --wait", "")
	d.closed(d.outside, "udp 10.1.0.1:7002")
	for _, name := range []string{"denying", "own", "all"} {
		d.says("firewall show", `(?m)^`+name+` .* open +[1-9]`)
	}
	d.says("firewall show", `(?m)^quiet .* closed +0 `)
}
