package manifest

import (
	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/yamldoc"
)

// addNodePorts adds a Service as a workload, if it has ports on the nodes. Those that
// a load balancer gets unasked are left out, since nearly every repository has one.
func (o *Objects) addNodePorts(doc yamldoc.Node) {
	kind := doc.Get("spec", "type").Word()
	if addresses := doc.Peek("spec", "externalIPs"); len(addresses.Children()) > 0 {
		o.findings = append(o.findings, model.NotRead.At(addresses.Source(),
			"externalIPs opens this Service's ports to anyone on the nodes with those addresses, which is not planned; remove it, or guard them in another firewall"))
	}
	var all []kube.NodePort
	for i, item := range doc.Get("spec", "ports").Items() {
		number := api.HostPort(item.Get("nodePort").Port())
		if (kind == "nodeport" || kind == "loadbalancer" && number != 0) && withinLimit(item, i+1) {
			all = append(all, kube.NodePort{Name: item.Get("name").Text(), Protocol: item.Get("protocol").Word(), Number: number, Source: item.Source()})
		}
	}
	if len(all) > 0 {
		obj := newObject(doc, "service")
		obj.Name = "service/" + obj.Name
		kube.DescribeNodePorts(&obj.Workload, all)
		o.workloads = append(o.workloads, obj)
	}
}
