//go:build e2e && linux

package firewall_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

const grantableTools = "ranges: [{name: tools, ports: 7100-7199, allow: [10.1.0.0/24], grantable: 4h}]"

func TestAGrantForAServiceCoversItsNextClaimsButNoOtherOwners(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7100, 7101, 7102, 7103, 7104)
	server, agent := d.start(nil, "--guard-strangers")
	d.says("apply --wait -f "+d.file("berth.yaml", grantableTools), "")
	token := func(name, role string) string {
		return " --token-file " + d.file(name+".token", d.says("token create "+name+" --for 30d --role "+role, `\S+`)[0])
	}
	fleet, other, dev := token("fleet", "adapter"), token("other", "adapter"), token("dev", "access")
	at := func(port string) string { return "tcp " + nodeOuter4 + ":" + port }
	d.says("claim arena-1 --service arena --port debug,host=7100 --port admin,host=7101 --wait"+fleet, "")
	d.says("allow --service arena:debug --from 198.51.100.2 --for 1h --name home --wait"+dev, "home +service arena")
	first := d.connect(d.outside, at("7100"))

	d.says("claim arena-2 --service arena --port debug,host=7102 --wait"+fleet, "")
	d.says("claim lobby-1 --service lobby --port debug,host=7103 --wait"+fleet, "")
	d.says("claim squatter --service arena --port debug,host=7104 --wait"+other, "")
	d.answers(d.outside, "node", at("7102"))
	d.closed(d.outside, at("7101"), at("7103"), at("7104"))
	d.says("explain "+node4+":7102 --from 198.51.100.2", `grant "home" opens port "debug" of claim "arena-2"`)

	// The service loses every claim, and the other owner takes a name and a number.
	d.says("release arena-1 arena-2 --wait"+fleet, "")
	silent(t, first)
	d.says("claim arena-1 --service arena --port debug,host=7100 --wait"+other, "")
	d.says("claim arena-3 --service arena --port debug,host=7102 --wait"+fleet, "")
	d.answers(d.outside, "node", at("7102"))
	d.closed(d.outside, at("7100"))

	server.Kill()
	agent.Kill()
	d.nft("flush ruleset")
	d.startAgent("--guard-strangers").Await("applied the saved state")
	d.answers(d.outside, "node", at("7102"))
	d.closed(d.outside, at("7100"), at("7104"))
}

func TestOpenConnectionsOutliveAGrantOnlyAsFarAsItAsks(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7100)
	serve(d.container(2), 22)
	d.start(nil, "--guard-strangers")
	d.says("apply --wait -f "+d.file("berth.yaml", grantableTools), "")
	d.says("claim here --port ssh,host=7100,protocol=tcpudp --wait", "")
	d.says("claim forwarded --port ssh,host=7101,target=22 --target-address 10.244.0.2 --wait", "")
	dev := " --token-file " + d.file("dev.token", d.says("token create dev --role access", `\S+`)[0])
	here, forwarded, udp := "tcp "+nodeOuter4+":7100", "tcp "+nodeOuter4+":7101", "udp "+nodeOuter4+":7100"

	d.says("allow here --from 198.51.100.2 --for 4s --keep-open 5s --wait"+dev, "open connections 5s more")
	cut := time.Now().Add(9 * time.Second)
	brief, datagrams := d.connect(d.outside, here), d.connect(d.outside, udp)
	d.says("allow forwarded --from 198.51.100.2 --for 3s --keep-open 1h --wait"+dev, "")
	lasting := d.connect(d.outside, forwarded)

	d.closes(d.outside, here, forwarded, udp)
	time.Sleep(time.Second) // for the sweep that follows a grant's end
	d.carries(brief, "node")
	d.carries(lasting, "container")
	silent(t, datagrams)
	d.says("firewall show", `keep +198.51.100.2/32 +tools +7101/tcp`)

	time.Sleep(time.Until(cut) + silence)
	silent(t, brief)
	d.carries(lasting, "container")
	d.says("token revoke dev --grants", "revoked")
	d.says("claim barrier --port x,range=tools --wait", "")
	silent(t, lasting)
}

func TestARestoreBringsBackNoGrantForAServiceThatWasRemoved(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7100, 7101, 7102)
	server, _ := d.start(standardRanges(), "--guard-strangers")
	at := func(port string) string { return "tcp " + nodeOuter4 + ":" + port }
	for service, port := range map[string]string{"kept": "7100", "removed": "7101", "emptied": "7102"} {
		d.says("claim "+service+" --service "+service+" --port debug,host="+port, "")
		d.says("allow --service "+service+" --name "+service+" --from 198.51.100.2 --for 1h --wait", "")
	}
	backup, data := filepath.Join(d.dir, "backup"), filepath.Join(d.dir, "server")
	d.says("backup "+backup, "")
	d.says("release emptied", "")
	d.says("grants remove removed emptied --wait", "")
	d.closed(d.outside, at("7101"))

	server.Kill()
	must(t, os.RemoveAll(data))
	d.says("restore "+backup+" --data "+data, "")
	d.startServer()
	lab.Eventually(t, "the node to take claims", func() error {
		_, err := d.node.Output(d.berth, "claim", "next", "--service", "emptied", "--port", "debug,host=7102", "--wait")
		return err
	})
	if grants, err := d.api.Grants(t.Context(), ""); err != nil || len(grants) != 1 || grants[0].Name != "kept" {
		t.Errorf("the grants are %+v, %v", grants, err)
	}
	d.answers(d.outside, "node", at("7100"))
	d.closed(d.outside, at("7101"), at("7102"))
}
