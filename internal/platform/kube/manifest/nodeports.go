package manifest

import (
	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/yamldoc"
)

// addNodePorts adds a Service as a workload, if it has ports on the nodes. Those that
// a load balancer gets unasked are left out, since nearly every repository has one.
func (o *Objects) addNodePorts(doc yamldoc.Node) {
	kind := doc.Get("spec", "type").Word()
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
